"""The process that holds one loaded model. It is single-threaded Python, and never imports trio."""
