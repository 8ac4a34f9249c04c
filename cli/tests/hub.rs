//! Models named by id, downloaded from a stand-in hub.
#![cfg(test)]
#![cfg(feature = "hub")]

#[path = "hub/mod.rs"]
mod hub;
