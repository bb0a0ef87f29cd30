"""From rows to tokens: formats, chats, and which tokens are scored."""
