fn main() -> std::process::ExitCode {
    opgate_bus::main("opgate-publisher-rest", opgate_publisher_rest::serve)
}
