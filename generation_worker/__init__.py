"""The generation role: reserve, receive, admit, decode."""
