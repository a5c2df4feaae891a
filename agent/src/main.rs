fn main() -> std::process::ExitCode {
    sandtrail::main()
}
