"""What runs when a compiled callable is called."""
