"""The episode record, which every other part reads or writes."""
