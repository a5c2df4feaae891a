//! Secrets in a command's arguments and input. A result is an argument's position and a range in it.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use super::look::{ValueAppearance, is_placeholder};
use super::names::{NameSensitivity, is_name_character, secrecy_of};
use super::verdict::{ValueForm, judge};
use super::{compile, secret_stores};
use crate::event::text::file_name;

/// What a program's one-letter flags take.
#[derive(Clone, Copy, Default)]
struct ShortFlags {
    /// A password, as the next argument or joined to the flag.
    password: &'static str,
    /// A password, but only if it is joined to the flag.
    joined_password: &'static str,
    /// A password, but only as the next argument.
    separate_password: &'static str,
    /// `USER:PASSWORD`
    login: &'static str,
    /// `NAME=VALUE`
    cookie: &'static str,
}

/// The letters that many programs use for a password or a key. The value's look must confirm it.
const USUAL_LETTERS: &str = "pPwakAN";
const LOGIN_FLAGS: &[&str] = &["-u", "-U", "--user", "--proxy-user", "--auth"];
const INPUT_FLAGS: &[&str] = &["--with-token", "--passphrase-fd"];
const INPUT_PROGRAMS: &[&str] = &["chpasswd", "cryptsetup", "kinit", "passwd", "smbpasswd"];

fn flags_of(program: &str) -> Option<ShortFlags> {
    let mut flags = ShortFlags::default();
    match file_name(program) {
        "curl" => (flags.login, flags.cookie) = ("uU", "b"),
        "http" | "https" | "xh" => flags.login = "a",
        "7z" | "7za" | "mariadb" | "mariadb-dump" | "mysql" | "mysqladmin" | "mysqldump"
        | "rar" | "unrar" => flags.joined_password = "p",
        // As in `docker login` and `helm registry login`.
        "login" | "mongo" | "mongodump" | "mongorestore" | "mongosh" | "sshpass" | "twine"
        | "useradd" | "usermod" => flags.password = "p",
        "ssh-keygen" => flags.password = "NP",
        "openssl" => flags.separate_password = "k",
        "rpcclient" | "smbclient" => flags.login = "U",
        "mosquitto_pub" | "mosquitto_sub" | "sqlcmd" | "unzip" | "zip" => flags.password = "P",
        "redis-cli" | "valkey-cli" => flags.password = "a",
        "ldapadd" | "ldapmodify" | "ldapsearch" => flags.password = "w",
        _ => return None,
    }
    Some(flags)
}

/// Whether a text has anything that only splitting it into words would show.
pub fn may_be_in(text: &str) -> bool {
    static SIGN: LazyLock<Regex> =
        LazyLock::new(|| compile(r#"[ \t]-|\| *[a-z]|<<|\\["']|'"'| set |printf "#));
    SIGN.is_match(text)
}

pub fn in_arguments(argv: &[&str]) -> Vec<(usize, Range<usize>)> {
    let mut found = Vec::new();
    // The program can stand anywhere, as in `docker exec db mysql`.
    let mut flags = ShortFlags::default();
    let mut is_setting = false;
    for (position, argument) in argv.iter().enumerate() {
        let previous = position.checked_sub(1).map_or("", |before| argv[before]);
        let secret = after_name(previous, argument, is_setting)
            .or_else(|| after_equals_sign(argument).filter(|_| !is_script_flag(previous)))
            .or_else(|| after_short_flag(previous, argument, flags))
            .or_else(|| joined_to_short_flag(argument, flags));
        // The rest of its command line is another program's.
        if secret.is_some() && previous == "-p" {
            flags.password = "";
        }
        found.extend(secret.map(|range| (position, range)));
        flags = flags_of(argument).unwrap_or(flags);
        is_setting |= matches!(*argument, "set" | "config" | "configure" | "setx");
    }
    found.extend(in_printf(argv));
    found.extend(in_htpasswd(argv));
    found.extend(secret_stores::in_arguments(argv));
    found
}

fn is_script_flag(flag: &str) -> bool {
    flag.starts_with('-') && flag.ends_with('c')
}

/// `--password VALUE`, or `config set password VALUE`.
fn after_name(name: &str, value: &str, is_setting: bool) -> Option<Range<usize>> {
    let is_name = (name.starts_with('-') || is_setting) && !name.contains(['=', ' ']);
    if !is_name || (value.starts_with('-') && ValueAppearance::of(value) != ValueAppearance::Random)
    {
        return None;
    }
    judge(name, secrecy_of(name)?, value, ValueForm::Literal)
}

/// `NAME=VALUE` as a whole argument, whose value can hold anything.
fn after_equals_sign(argument: &str) -> Option<Range<usize>> {
    let (name, value) = argument.split_once('=')?;
    // A flag can take an assignment, as in `-var=password=VALUE`.
    if name.starts_with('-') && !value.starts_with('-') && secrecy_of(name).is_none() {
        return Some(shifted(after_equals_sign(value)?, name.len() + 1));
    }
    // Further pairs follow in a query or a connection string.
    let has_more_pairs = value.contains(['&', ';', ' ']) && value.contains('=');
    if has_more_pairs || !name.chars().all(is_name_character) {
        return None;
    }
    let secret = judge(name, secrecy_of(name)?, value, ValueForm::Literal)?;
    Some(shifted(secret, name.len() + 1))
}

/// Flags can be clustered, and then the last takes the value: `curl -su bot:secret`.
fn after_short_flag(flag: &str, value: &str, flags: ShortFlags) -> Option<Range<usize>> {
    if value.starts_with('-') {
        return None;
    }
    let letters = flag.strip_prefix('-')?;
    let is_cluster = letters.len() <= 5 && letters.bytes().all(|it| it.is_ascii_alphabetic());
    let letter = letters.chars().last().filter(|_| is_cluster);
    let is_one_of = |known: &str| letter.is_some_and(|letter| known.contains(letter));
    if is_one_of(flags.password) || (is_one_of(flags.separate_password) && letters.len() == 1) {
        password(value)
    } else if is_one_of(flags.login) || (LOGIN_FLAGS.contains(&flag) && !flags.login.is_empty()) {
        after_user(value, password)
    } else if is_one_of(flags.cookie) || flag == "--cookie" {
        let (name, cookie) = value.split_once('=')?;
        let secret = judge("", NameSensitivity::Secret, cookie, ValueForm::Line)?;
        Some(shifted(secret, name.len() + 1))
    } else if LOGIN_FLAGS.contains(&flag) {
        after_user(value, random)
    } else if is_one_of(USUAL_LETTERS) && letters.len() == 1 {
        random(value)
    } else {
        None
    }
}

/// `mysql -psecret`, or `curl -ubot:secret`.
fn joined_to_short_flag(argument: &str, flags: ShortFlags) -> Option<Range<usize>> {
    let (letter, value) = argument.strip_prefix('-')?.split_at_checked(1)?;
    let secret = if flags.joined_password.contains(letter) || flags.password.contains(letter) {
        // In `find mysql -print`, it is a flag of another program.
        password(value).filter(|_| !matches!(value, "rint" | "rint0" | "rintf" | "rune" | "ath"))
    } else if flags.login.contains(letter) {
        after_user(value, password)
    } else if matches!(letter, "p" | "P") {
        random(value)
    } else {
        None
    };
    Some(shifted(secret?, 2))
}

/// `printf 'TOKEN=%s\n' VALUE`
fn in_printf(argv: &[&str]) -> Vec<(usize, Range<usize>)> {
    let ["printf", format, values @ ..] = argv else {
        return Vec::new();
    };
    let mut found = Vec::new();
    for (index, (before, value)) in format.split("%s").zip(values).enumerate() {
        let before = before.trim_end_matches(['=', ':', ' ', '"']);
        let name = &before[before.trim_end_matches(is_name_character).len()..];
        let secret = secrecy_of(name).and_then(|it| judge(name, it, value, ValueForm::Literal));
        found.extend(secret.map(|range| (index + 2, range)));
    }
    found
}

/// `htpasswd -b FILE USER PASSWORD`, which has no file after `-n`.
fn in_htpasswd(argv: &[&str]) -> Option<(usize, Range<usize>)> {
    let is_start = |pair: &[&str]| file_name(pair[0]) == "htpasswd" && pair[1].starts_with('-');
    let start = argv.windows(2).position(is_start)?;
    let mut letters = String::new();
    let mut position = start + 1;
    while let Some(flags) = argv.get(position)?.strip_prefix('-') {
        if !flags.bytes().all(|it| it.is_ascii_alphanumeric()) {
            return None;
        }
        letters.push_str(flags);
        // These two take a number.
        position += if flags.ends_with(['C', 'r']) { 2 } else { 1 };
    }
    if !letters.contains('b') {
        return None;
    }
    position += if letters.contains('n') { 1 } else { 2 };
    Some((position, password(argv.get(position)?)?))
}

/// Whether a command takes a password on its standard input.
pub fn reads_a_password(argv: &[&str]) -> bool {
    let is_input_flag = |argument: &str| {
        let name = argument.strip_suffix("-stdin");
        INPUT_FLAGS.contains(&argument)
            || name.and_then(secrecy_of) >= Some(NameSensitivity::Secret)
    };
    match argv {
        ["sudo", "-S", ..] => true,
        ["sudo", program, ..] | [program, ..] if INPUT_PROGRAMS.contains(program) => true,
        _ if secret_stores::stores_a_secret(argv) => true,
        _ => argv.iter().any(|argument| is_input_flag(argument)),
    }
}

/// The passwords that `echo` or `printf` passes to such a command.
pub fn in_output(argv: &[&str]) -> Vec<(usize, Range<usize>)> {
    let ["echo" | "printf", ..] = argv else {
        return Vec::new();
    };
    let mut found = Vec::new();
    for (position, text) in argv.iter().enumerate().skip(1) {
        if !text.starts_with('-') {
            found.extend(in_password_lines(text).into_iter().map(|it| (position, it)));
        }
    }
    found
}

/// Each line is `PASSWORD` or `USER:PASSWORD`.
pub fn in_password_lines(text: &str) -> Vec<Range<usize>> {
    let mut found = Vec::new();
    for line in text.lines() {
        let secret = if line.contains(':') {
            after_user(line, password)
        } else {
            password(line)
        };
        let offset = line.as_ptr() as usize - text.as_ptr() as usize;
        found.extend(secret.map(|range| shifted(range, offset)));
    }
    found
}

fn after_user(login: &str, test: fn(&str) -> Option<Range<usize>>) -> Option<Range<usize>> {
    let (user, secret) = login.split_once([':', '%'])?;
    // Some services take a key as the user's name, with no password.
    if secret.is_empty() {
        return random(user);
    }
    Some(shifted(test(secret)?, user.len() + 1))
}

/// For a value that the program says is a password. `-p 3306:3306` is still another program's.
fn password(value: &str) -> Option<Range<usize>> {
    let is_ports = value.contains(':') && ValueAppearance::of(value) == ValueAppearance::Reference;
    (!is_placeholder(value) && !is_ports).then_some(0..value.len())
}

fn random(value: &str) -> Option<Range<usize>> {
    let is_one_word = !value.contains([':', '=', '.', '/']);
    (is_one_word && ValueAppearance::of(value) == ValueAppearance::Random).then_some(0..value.len())
}

pub(super) fn shifted(range: Range<usize>, offset: usize) -> Range<usize> {
    range.start + offset..range.end + offset
}
