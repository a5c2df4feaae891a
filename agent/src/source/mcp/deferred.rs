//! Calls whose first response is not their result: the server has begun a task, or needs input.

use sandtrail_common::ingest::ToolCallOutcome;

use crate::hash::{fingerprint, hash_json};
use crate::source::json::LazyObject;

const DEFERRED_MAX: usize = 256;

/// Each call is known by its key in reports.
#[derive(Default)]
pub struct DeferredCalls {
    /// By a fingerprint of the task's id, oldest first.
    tasks: Vec<(u64, u64)>,
    /// By [`identity_of`] the call. The client will repeat each with its answers.
    awaiting_input: Vec<(u64, u64)>,
}

impl DeferredCalls {
    /// Keeps a call open if `result` is not its end. Returns whether it did.
    pub fn defer(&mut self, key: u64, identity: u64, result: &LazyObject) -> bool {
        if self.tasks.len() + self.awaiting_input.len() >= DEFERRED_MAX {
            return false;
        }
        if result.has_string("resultType", "input_required") {
            self.awaiting_input.push((identity, key));
            return true;
        }
        // The first revision with tasks wrapped them.
        let task = match result.get::<LazyObject>("task") {
            Some(task) if result.raw("content").is_none() => task_of(&task),
            _ => task_of(result).filter(|_| result.has_string("resultType", "task")),
        };
        self.tasks.extend(task.map(|task| (task, key)));
        task.is_some()
    }

    /// The call that a `tools/call` with these parameters continues.
    pub fn resume(&mut self, params: &LazyObject) -> Option<u64> {
        params
            .raw("inputResponses")
            .or(params.raw("requestState"))?;
        take(&mut self.awaiting_input, identity_of(params))
    }

    /// The calls that wait for input. A client that starts another call has given them up.
    pub fn abandon_awaiting(&mut self) -> Vec<u64> {
        self.awaiting_input.drain(..).map(|(_, key)| key).collect()
    }

    /// The call that ends, if `state` is that of a finished task.
    pub fn update(&mut self, state: &LazyObject) -> Option<(u64, ToolCallOutcome)> {
        let wrapped = state.get::<LazyObject>("task");
        let state = wrapped.as_ref().unwrap_or(state);
        let outcome = match state.get::<&str>("status")? {
            "completed" if state.object("result").get("isError") == Some(true) => {
                ToolCallOutcome::Error
            }
            "completed" => ToolCallOutcome::Ok,
            "failed" => ToolCallOutcome::Error,
            "cancelled" => ToolCallOutcome::Cancelled,
            _ => return None,
        };
        Some((self.end_task(task_of(state)?)?, outcome))
    }

    pub fn end_task(&mut self, task: u64) -> Option<u64> {
        take(&mut self.tasks, task)
    }

    pub fn take_tasks(&mut self) -> Vec<u64> {
        self.tasks.drain(..).map(|(_, key)| key).collect()
    }
}

pub fn task_of(object: &LazyObject) -> Option<u64> {
    Some(fingerprint(&[object.text("taskId")?.as_bytes()]))
}

/// What a call and its repetition have in common.
pub fn identity_of(params: &LazyObject) -> u64 {
    let arguments = hash_json(&params.value("arguments").unwrap_or_default());
    let name = params.text("name").unwrap_or_default();
    fingerprint(&[name.as_bytes(), &arguments.to_le_bytes()])
}

fn take(calls: &mut Vec<(u64, u64)>, wanted: u64) -> Option<u64> {
    let position = calls.iter().position(|(known, _)| *known == wanted)?;
    Some(calls.remove(position).1)
}
