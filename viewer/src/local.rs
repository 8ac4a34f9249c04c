//! A model in this process, behind a server that only this viewer can use.

use std::hash::{BuildHasher, RandomState};
use std::thread;

use laguna_server::{BoxError, ModelSource, Server, ServerOptions};

use crate::Viewer;
use crate::feed::Status;

pub(crate) fn run(model: impl ModelSource) -> Result<Viewer, BoxError> {
    let server = Server::bind("127.0.0.1", 0)?;
    // Other users of the machine can reach the port. The system's randomness keys this hash.
    let secret = RandomState::new();
    let key = format!("{:016x}{:016x}", secret.hash_one(0), secret.hash_one(1));
    let mut viewer = Viewer::attach(&format!("http://{}", server.address()?), Some(key.clone()))?;
    viewer.owns_server = true;

    let mut options = ServerOptions::default();
    options.api_key = Some(key);
    options.trace = true;
    let feed = viewer.feed.clone();
    thread::spawn(move || {
        let error = server.run(model, options).err().map(anyhow::Error::from);
        feed.set_status(Status::Stopped(error.map(|error| format!("{error:#}"))));
    });
    Ok(viewer)
}
