"""Working with what was committed: tags, restore, vacuum and provenance."""
