//! The conformance suite of onceq: scenarios, faults, checker and reports.
