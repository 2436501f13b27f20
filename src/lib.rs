//! onceq
