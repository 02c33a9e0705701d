"""report.html, and the warnings that it and the console give."""
