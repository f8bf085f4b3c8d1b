"""What a person must read before a new release of the engine is supported."""
