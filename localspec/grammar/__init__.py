"""From schemas, regular expressions, GBNF and Lark to masks of allowed tokens."""
