"""The search index that nearest demos and documents share."""
