//! Pulls from and publishes to a test hub on loopback. The ignored tests meet the real hub and Python's client.

mod access;
mod cache;
mod card;
mod interop;
mod mirror;
mod names;
mod publish;
mod selection;
mod support;
mod transfer;
