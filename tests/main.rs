//! End-to-end suites. They use the built binary, real workers and real sandboxes. Only the model is scripted.

mod suites;
mod support;
