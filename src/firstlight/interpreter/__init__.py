"""A concrete bytecode interpreter that notes what a call reads and writes."""
