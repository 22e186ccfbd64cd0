"""What does everything need? Errors, text, files, signatures and the run record."""
