"""Flash attention, and flash decoding for a few queries."""
