"""`fumehood compose`: several sandboxes, joined only by declared and logged channels."""
