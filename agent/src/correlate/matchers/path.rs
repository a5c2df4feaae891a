//! A call's arguments name the file that an event touched.

use std::sync::Arc;

use super::{Candidates, EventContext, Matcher};
use crate::agents::Profiles;
use crate::correlate::calls::CallWindow;
use crate::correlate::facts::Subject;
use crate::correlate::targets::{NamedPath, PathStart};
use crate::event::Evidence;
use crate::event::text::{file_name, split_path};
use crate::model::OperationKind;
use crate::model::paths::is_within;

/// How the names of tools that change nothing begin.
const READING_TOOLS: [&str; 5] = ["read", "view", "list", "grep", "glob"];

struct PathMatcher;

pub fn new(_: &Profiles) -> impl Matcher + use<> {
    PathMatcher
}

impl Matcher for PathMatcher {
    fn evidence(&self) -> Evidence {
        Evidence::Path
    }

    fn match_event(&self, context: &EventContext) -> Vec<Arc<CallWindow>> {
        let Subject::File(path, to) = &context.event.subject else {
            return Vec::new();
        };
        let touched = TouchedFile {
            path,
            to: to.as_deref(),
            cwd: context.process.cwd_at(context.event.time),
            project: context.process.agent_role.project(),
        };
        if let Candidates::Bound(_) = context.candidates {
            return choose_among_bound(context.candidates, &touched);
        }
        let changes_it = context.event.changes_a_file();
        let makes_a_folder = changes_it && context.event.operation == OperationKind::MakeFolder;
        context.candidates.matching(|call| {
            if changes_it && only_reads(call) {
                false
            } else if makes_a_folder {
                touched.is_on_the_way_to_a_file_of(call)
            } else {
                touched.is_named_by(call)
            }
        })
    }
}

/// One of these calls is known to be at work, so weaker evidence counts too.
fn choose_among_bound(bound: &Candidates, touched: &TouchedFile) -> Vec<Arc<CallWindow>> {
    // The words of a command only tell calls apart, so they add nothing if there is just one.
    let has_rivals = bound.calls().len() > 1;
    let names_it = |call: &CallWindow| {
        touched.is_named_by(call) || (has_rivals && touched.is_in_a_command_of(call))
    };
    let may_touch_it = |call: &CallWindow| {
        names_it(call) || touched.is_in_a_folder_of(call) || call.targets.has_computed_paths
    };
    let mut fitting = bound.matching(may_touch_it);
    fitting.retain(|call| names_it(call) || touched.is_in_a_folder_of(call));
    // A folder is weak evidence. It holds only if each other call says that it works elsewhere.
    let says_where =
        |call: &Arc<CallWindow>| folders_of(call).any(|it| it.start == PathStart::Root);
    if !bound.calls().iter().all(says_where) {
        fitting.retain(|call| names_it(call));
    }
    fitting
}

fn folders_of(call: &CallWindow) -> impl Iterator<Item = &NamedPath> {
    call.targets.paths.iter().chain(&call.targets.folders)
}

fn only_reads(call: &CallWindow) -> bool {
    let starts_with = |verb: &&str| {
        let start = call.call.tool.get(..verb.len());
        start.is_some_and(|start| start.eq_ignore_ascii_case(verb))
    };
    READING_TOOLS.iter().any(starts_with)
}

struct TouchedFile<'a> {
    path: &'a str,
    to: Option<&'a str>,
    /// The working folder of the process that touched it.
    cwd: Option<&'a str>,
    /// The folder in which the agent was started.
    project: Option<&'a str>,
}

impl TouchedFile<'_> {
    fn paths(&self) -> impl Iterator<Item = &str> {
        std::iter::once(self.path).chain(self.to)
    }

    fn is_named_by(&self, call: &CallWindow) -> bool {
        call.targets.paths.iter().any(|named| {
            let name = file_name(&named.rest);
            // Most events fail this quick test, which spares resolving the path.
            self.paths().any(|path| file_name(path).contains(name))
                && self.fits(call, named, |path, named| {
                    path == named || is_temporary_for(path, named)
                })
        })
    }

    /// A tool makes the folders on the way to its file.
    fn is_on_the_way_to_a_file_of(&self, call: &CallWindow) -> bool {
        call.targets.paths.iter().any(|named| {
            named.rest.contains(file_name(self.path))
                && self.fits(call, named, |folder, named| is_within(named, folder))
        })
    }

    /// A shell's working folder is not known, so only the end of the path can be compared.
    fn is_in_a_command_of(&self, call: &CallWindow) -> bool {
        let mut words = call
            .targets
            .command_paths
            .iter()
            .filter(|it| !it.rest.is_empty());
        words.any(|word| self.paths().any(|path| path.ends_with(&word.rest)))
    }

    fn is_in_a_folder_of(&self, call: &CallWindow) -> bool {
        let cwd = self.cwd.unwrap_or_default();
        folders_of(call).any(|folder| self.paths().any(|path| folder.contains(path, cwd)))
    }

    /// Tries each place from which a tool may have started the named path. `fits` gets a touched
    /// path and the named one, both absolute.
    fn fits(&self, call: &CallWindow, named: &NamedPath, fits: fn(&str, &str) -> bool) -> bool {
        let fits_any = |named: &str| self.paths().any(|path| fits(path, named));
        match named.start {
            // Some tools take the project as their root.
            PathStart::Root => {
                fits_any(&named.rest)
                    || self
                        .project
                        .is_some_and(|it| fits_any(&[it, &named.rest].concat()))
            }
            PathStart::Home => self.paths().any(|path| path.ends_with(&named.rest)),
            PathStart::Relative(_) => [self.cwd, self.project].into_iter().flatten().any(|base| {
                let mut own_folders = call.targets.folders.iter().map(|it| it.resolve(base));
                fits_any(&named.resolve(base))
                    || own_folders.any(|it| fits_any(&named.resolve(&it)))
            }),
        }
    }
}

/// Whether a file is a temporary one beside `named`, such as `a.txt.tmp.7` or `.a.txt.1f96.tmp`.
fn is_temporary_for(touched: &str, named: &str) -> bool {
    let ((folder, temporary), (named_folder, name)) = (split_path(touched), split_path(named));
    let hidden = || temporary.strip_prefix('.')?.strip_prefix(name);
    let Some(ending) = temporary.strip_prefix(name).or_else(hidden) else {
        return false;
    };
    // The rest must look random, or `a.txt.tmp` would be a temporary file for `a`.
    let is_random =
        |part: &str| part.len() >= 6 || part.bytes().all(|byte| byte.is_ascii_hexdigit());
    let parts = || ending.split(['.', '-']);
    folder == named_folder
        && ending.starts_with('.')
        && parts().any(|part| part == "tmp")
        && parts().all(|part| part == "tmp" || is_random(part))
}
