"""What operators are made with, and what finds and applies them. No operator is defined here."""
