"""What makes an export fit to publish: its lineage, its card, and nothing private."""
