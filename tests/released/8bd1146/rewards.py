def letters(completions, level, **_):
    """A reward. Every third group is flat."""
    return [len(completion[0]["content"]) % 5 * factor for completion, factor in zip(completions, level, strict=True)]
