//! The SQS backend against an emulator. Run it with `scripts/test`.

mod connecting;
mod consuming;
mod publishing;
mod relay;
mod rig;
mod topology;
