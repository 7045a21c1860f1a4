"""What a drawn graph is turned into. No report changes it."""
