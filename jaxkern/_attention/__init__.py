"""The pieces of a flash-attention kernel that do not depend on where its keys come from."""
