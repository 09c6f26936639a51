//! The cases that every source and sink must pass.
