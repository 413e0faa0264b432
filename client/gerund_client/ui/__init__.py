"""The server behind `gectl ui`. A page says what it shows, and gets each part as it changes."""
