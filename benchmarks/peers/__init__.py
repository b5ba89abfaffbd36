"""What a user could run instead of jaxkern."""
