"""Plans: asking for one, checking it, and carrying it out."""
