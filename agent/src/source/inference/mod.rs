//! Model traffic, as the inference hook shows it: requests, replies, and the tool calls in them.

mod api;
mod decode;
mod exchange;
mod framing;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
mod listener;
#[cfg(test)]
mod tests;

pub use listener::listen;
