"""What networks are built from. A module binds its tensors when it is built, and computes only through a back end."""
