//! The forms in which matchers compare commands.

use crate::correlate::arguments::CallCommand;
use crate::correlate::keys::Digest;
use crate::event::text::file_name;

/// A call's command as a script, and as an argv.
pub fn call_command_keys(command: &CallCommand) -> Vec<Digest> {
    let mut keys = Vec::from_iter(command.words.as_deref().and_then(words_key));
    if let Some(script) = &command.text {
        keys.push(script_key(script));
        keys.extend(key_without_cd(script));
    }
    keys
}

pub fn script_key(script: &str) -> Digest {
    Digest::of(script.trim())
}

pub fn script_key_in(folder: &str, script: &str) -> Digest {
    Digest::of((folder.trim_end_matches('/'), script.trim()))
}

/// An agent may drop a leading `cd` to the folder that it is in.
fn key_without_cd(script: &str) -> Option<Digest> {
    let (folder, rest) = script.trim_start().strip_prefix("cd ")?.split_once("&&")?;
    let [folder] = <[String; 1]>::try_from(shlex::split(folder)?).ok()?;
    Some(script_key_in(&folder, rest))
}

/// The program counts by its name, since launchers differ on whether `argv[0]` is its path.
pub fn words_key(words: &[String]) -> Option<Digest> {
    let (program, arguments) = words.split_first()?;
    Some(Digest::of((file_name(program), arguments)))
}
