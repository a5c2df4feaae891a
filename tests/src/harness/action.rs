//! Actions: functions of a test that run in another process, usually inside the sandbox.
//!
//! The test binary starts itself again with arguments that identify the function. An action
//! therefore cannot capture variables; it gets its input from the environment or from files.

use std::ffi::OsString;

/// The argv that runs `action`. It names the function by its offset from another, which is the same
/// wherever the binary is loaded.
pub fn argv(action: fn()) -> Vec<OsString> {
    let offset = (action as usize).wrapping_sub(run_if_requested as fn() as usize);
    vec![
        std::env::current_exe().unwrap().into(),
        "act".into(),
        offset.to_string().into(),
    ]
}

/// The shell command that runs `action`.
pub fn script(action: fn()) -> String {
    argv(action)
        .iter()
        .map(|word| format!("'{}'", word.display()))
        .collect::<Vec<_>>()
        .join(" ")
}

/// If this process was started by [`argv`], runs the action and exits.
pub fn run_if_requested() {
    let arguments: Vec<OsString> = std::env::args_os().collect();
    if arguments.get(1).is_some_and(|first| first == "act") {
        let offset: usize = arguments[2].to_str().unwrap().parse().unwrap();
        // SAFETY: `argv` computed the offset from a function of this type in this very binary.
        let action = unsafe {
            std::mem::transmute::<usize, fn()>(
                (run_if_requested as fn() as usize).wrapping_add(offset),
            )
        };
        action();
        std::process::exit(0);
    }
}

/// In an action: replaces it with the command that follows it in the argv.
pub fn exec_remaining_args() {
    use std::os::unix::process::CommandExt;
    let rest: Vec<OsString> = std::env::args_os().skip(3).collect();
    panic!(
        "{}",
        std::process::Command::new(&rest[0]).args(&rest[1..]).exec()
    );
}
