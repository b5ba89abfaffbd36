"""What every operation shares: input checks, dispatch and the rules for JAX transforms."""
