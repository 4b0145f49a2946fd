"""The checkpoint on disk (docs/format.md): streaming reads, writes and conversions, without torch."""
