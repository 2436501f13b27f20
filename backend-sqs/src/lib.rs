//! The Amazon SQS backend of onceq.
