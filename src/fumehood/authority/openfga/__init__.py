"""OpenFGA: actions become checks, which a server or the embedded evaluator answers."""
