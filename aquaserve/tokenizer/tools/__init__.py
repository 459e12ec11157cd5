"""Tool calls: the formats in which models write them, and the parsers that read those."""
