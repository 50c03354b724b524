//! Pulls from a test hub on loopback. The ignored tests meet the real hub and Python's client.

mod access;
mod cache;
mod interop;
mod names;
mod selection;
mod support;
mod transfer;
