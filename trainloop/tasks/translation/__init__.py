"""Translation and language identification in one decoder, from parallel and monolingual text."""
