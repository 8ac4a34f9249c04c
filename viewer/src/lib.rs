//! The viewer: draft acceptance and expert routing, drawn from trace events.
