//! Parses the model traffic that the inference hook reports: requests, replies and tool calls.

mod api;
mod decode;
mod exchange;
mod framing;
#[cfg(any(fuzzing, test))]
pub mod fuzz;
mod listener;
mod prompt;
#[cfg(test)]
mod tests;
mod turn;
mod unanswered;

#[cfg(test)]
pub use self::listener::kinds_of_events;
pub use listener::listen;
