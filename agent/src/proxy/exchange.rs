//! A hook's exchange that the two directions of a request share.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sandtrail_common::inference::Exchange;

/// It is shared because the request's body may still be arriving when the response begins. It is
/// empty for a request that is not recorded, and once the exchange has ended.
#[derive(Clone)]
pub struct SharedExchange(Arc<Mutex<Option<Exchange>>>);

impl SharedExchange {
    pub fn new(exchange: Option<Exchange>) -> SharedExchange {
        SharedExchange(Arc::new(Mutex::new(exchange)))
    }

    pub fn with(&self, action: impl FnOnce(&mut Exchange)) {
        if let Some(exchange) = &mut *self.lock() {
            action(exchange);
        }
    }

    pub fn end(&self) {
        if let Some(exchange) = self.lock().take() {
            exchange.end();
        }
    }

    pub fn fail(&self) {
        if let Some(exchange) = self.lock().take() {
            exchange.fail();
        }
    }

    /// The hook reports an exchange that is dropped before its end as cancelled.
    pub fn cancel(&self) {
        *self.lock() = None;
    }

    fn lock(&self) -> MutexGuard<'_, Option<Exchange>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
