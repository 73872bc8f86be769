use std::process::ExitCode;

fn main() -> ExitCode {
    opgate_bus::main("opgate-router", opgate_router::serve)
}
