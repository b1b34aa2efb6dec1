"""Text processing: tokenization, chat templates, detokenization, output parsing and grammars."""
