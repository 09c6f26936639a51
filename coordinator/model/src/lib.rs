//! The coordinator shares these types with nodes and commands.
