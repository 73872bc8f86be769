use std::process::ExitCode;

fn main() -> ExitCode {
    opgate_bus::main("opgate-tailer", opgate_tailer::serve)
}
