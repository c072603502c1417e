from ezpz.cli import launch_main

if __name__ == "__main__":
    launch_main()
