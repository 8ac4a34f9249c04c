//! What the page's scripts call. The interface runs on the browser's main thread and a model in a
//! worker, each in its own instance of this program. Between them goes the trace, as from a server.

mod model;
mod page;

pub use model::Model;
pub use page::Page;
