"""Times every command of every task, beside a plain torch program that does the same."""
