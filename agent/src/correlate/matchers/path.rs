//! A call's arguments name the file that an event touched.

use std::path::Path;
use std::sync::Arc;

use super::{Candidates, EventContext, Matcher};
use crate::agents::Profiles;
use crate::correlate::calls::CallWindow;
use crate::correlate::facts::Subject;
use crate::event::Evidence;
use crate::event::text::file_name;
use crate::model::{OperationKind, paths};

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
            cwd: context.process.cwd.as_deref(),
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
                // A tool makes the folders on the way to its file.
                touched.fits_any(call, |touched, named| named.starts_with(touched))
            } else {
                touched.is_named_by(call)
            }
        })
    }
}

/// One of these calls is known to be at work, so the folder that it names counts too.
fn choose_among_bound(bound: &Candidates, touched: &TouchedFile) -> Vec<Arc<CallWindow>> {
    let mut fitting = bound.matching(|call| {
        touched.is_named_by(call)
            || touched.fits_any(call, |touched, named| touched.starts_with(named))
    });
    // A folder is weak evidence. It holds only if each other call says that it works elsewhere.
    let says_where =
        |call: &Arc<CallWindow>| call.targets.paths.iter().any(|it| it.starts_with('/'));
    if !bound.calls().iter().all(says_where) {
        fitting.retain(|call| touched.is_named_by(call));
    }
    fitting
}

fn only_reads(call: &CallWindow) -> bool {
    let tool = call.call.tool.to_ascii_lowercase();
    READING_TOOLS.iter().any(|verb| tool.starts_with(verb))
}

struct TouchedFile<'a> {
    path: &'a str,
    to: Option<&'a str>,
    /// The folder that a call's relative paths start from.
    cwd: Option<&'a str>,
}

impl TouchedFile<'_> {
    fn is_named_by(&self, call: &CallWindow) -> bool {
        // Most events fail this quick test, which spares resolving the path.
        let may_be_it = |named: &&String| {
            let name = file_name(named);
            name == ".." || name == "." || self.paths().any(|path| file_name(path).contains(name))
        };
        let mut named = call.targets.paths.iter().filter(may_be_it);
        named.any(|named| {
            self.fits(named, |path, named| {
                path == named || is_temporary_for(path, named)
            })
        })
    }

    fn fits_any(&self, call: &CallWindow, fits: fn(&Path, &Path) -> bool) -> bool {
        call.targets
            .paths
            .iter()
            .any(|named| self.fits(named, fits))
    }

    /// `fits` gets a touched path and the named one, both absolute.
    fn fits(&self, named: &str, fits: fn(&Path, &Path) -> bool) -> bool {
        if self.cwd.is_none() && !named.starts_with('/') {
            return false;
        }
        let named = paths::resolve(self.cwd.unwrap_or_default(), named);
        self.paths().any(|path| fits(Path::new(path), &named))
    }

    fn paths(&self) -> impl Iterator<Item = &str> {
        std::iter::once(self.path).chain(self.to)
    }
}

/// Whether a file is a temporary one beside `named`, such as `a.txt.tmp.7` or `.a.txt.1f96.tmp`.
fn is_temporary_for(touched: &Path, named: &Path) -> bool {
    let (Some(temporary), Some(name)) = (name_of(touched), name_of(named)) else {
        return false;
    };
    let hidden = || temporary.strip_prefix('.')?.strip_prefix(name);
    let Some(ending) = temporary.strip_prefix(name).or_else(hidden) else {
        return false;
    };
    // All but `tmp` must be numbers, or `a.txt.tmp` would be a temporary file for `a`.
    let parts = || ending.split(['.', '-', '_']);
    touched.parent() == named.parent()
        && ending.starts_with('.')
        && parts().any(|part| part == "tmp")
        && parts().all(|part| part == "tmp" || part.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

fn name_of(path: &Path) -> Option<&str> {
    path.file_name()?.to_str()
}
